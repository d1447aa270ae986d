"""A phrase grammar that rewords a plain sentence in a style, preserving its name and value."""

import random
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """Each string lists alternatives, separated by `|`."""

    interjections: str
    vocatives: str
    prefixes: str
    suffixes: str
    substitutions: dict[str, str]

    def reword_sentence(self, sentence: str, protected: tuple[str, ...], rng: random.Random) -> str:
        """Return `sentence` in this style, with the `protected` substrings unchanged."""

        def substitute_word(match: re.Match[str]) -> str:
            alternatives = self.substitutions.get(match[0].lower(), match[0].lower())
            return match[0] if match[0] in protected else rng.choice(alternatives.split("|"))

        pattern = "|".join([*map(re.escape, protected), r"[A-Za-z]+"])
        clause = re.sub(pattern, substitute_word, sentence.removesuffix("."))
        phrases = self.interjections, self.vocatives, self.prefixes, self.suffixes
        interjection, vocative, prefix, suffix = (rng.choice(text.split("|")) for text in phrases)
        if clause.endswith("?"):
            return f"{interjection}, {vocative}! {clause[0].upper()}{clause[1:]}"
        variants = (
            f"{interjection}, {vocative}! {prefix} {clause}, {suffix}.",
            f"{interjection}! {prefix} {clause}, {vocative}, {suffix}!",
            f"{prefix} {clause}, {suffix}. {interjection}, {vocative}!",
        )
        return rng.choice(variants)


STYLES = {
    "shakespeare": Style(
        "Hark|Lo|Alas|Forsooth|Prithee|Marry|Soft|O fie|Good morrow|Attend",
        "my liege|gentle cousin|fair lady|good sirrah|sweet friend|noble lord|"
        "thou knave|kind nurse",
        "'Tis known that|Methinks|I do declare that|Know thou that|It is writ that|"
        "The heralds do proclaim that|In sooth|Mark thee well that",
        "by my troth|as heaven is my witness|upon mine honour|so the stars have willed|"
        "and thereby hangs a tale|ere I be forsworn|as sure as night doth follow day|"
        "I warrant thee",
        {
            "has": "hath|doth hold",
            "works": "doth toil|laboureth",
            "comes": "cometh|doth come",
            "earns": "earneth|doth win",
            "studied": "did study|did con",
            "born": "born|begot|brought forth",
            "began": "did begin|did commence",
            "town": "hamlet|fair city",
            "job": "post|charge",
            "say": "do tell|proclaim",
            "records": "scrolls|chronicles",
            "is": "is|is verily",
            "company": "house|guild",
        },
    ),
    "pirate": Style(
        "Arrr|Ahoy|Avast|Yo ho ho|Shiver me timbers|Blimey|Yarr|Heave ho|Blow me down|Aye aye",
        "matey|me hearties|ye landlubber|ye scallywag|ye bilge rat|cap'n|ye old sea dog|bucko",
        "Word on deck be that|I be tellin' ye|The parrot squawks that|Every swab knows|"
        "Ye best believe|The crew be sayin'|Me spyglass shows|Listen close, fer",
        "or I'll walk the plank|by Davy Jones' locker|on me last bottle o' rum|savvy|"
        "or feed me to the sharks|sure as the tide|by me wooden leg|an' that be no fish tale",
        {
            "is": "be",
            "are": "be",
            "was": "were",
            "of": "o'",
            "the": "th'|the",
            "for": "fer",
            "has": "be havin'|has got",
            "works": "be workin'|swabs decks",
            "comes": "sails|be comin'",
            "earns": "plunders|be earnin'",
            "studied": "learned the ropes|got learnin'",
            "born": "born|spawned|launched",
            "town": "port|harbor",
            "records": "logbooks|charts",
            "company": "crew|outfit",
        },
    ),
    "cowboy": Style(
        "Howdy|Well shoot|Yeehaw|Whoa there|Dagnabbit|Land sakes",
        "partner|stranger|sheriff|y'all|greenhorn|pilgrim",
        "I reckon|Folks round here say|Word at the saloon is|Dang if it ain't so that",
        "sure as sunup|or I'll eat my hat|bet your boots|plain as a prairie",
        {"works": "rides", "town": "settlement", "studied": "got schoolin'", "job": "stake"},
    ),
    "legal": Style(
        "Objection|For the record|Be advised|Take notice|Order|With respect",
        "your honor|counsel|members of the jury|learned colleague|madam clerk|bailiff",
        "It is hereby stipulated that|The evidence shows that|The affidavit states that|"
        "The court finds that",
        "under penalty of perjury|pursuant to exhibit B|without prejudice|as duly sworn",
        {"works": "renders services", "town": "municipality", "job": "position", "say": "attest"},
    ),
}
