"""Each TypedDict of keyword arguments matches the settings class that validates them."""

import importlib
import inspect
import pkgutil
from dataclasses import fields
from typing import get_type_hints, is_typeddict

import pytest

import learnscope.settings
from learnscope.settings import options
from learnscope.train.finetune import ReplayOptions, finetune

OPTIONS_CLASSES = [value for value in vars(options).values() if is_typeddict(value)]


def find_settings_class(options_class):
    name = options_class.__name__.removesuffix("Options") + "Settings"
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(learnscope.settings.__path__, "learnscope.settings.")
    ]
    (settings_class,) = {getattr(module, name) for module in modules if hasattr(module, name)}
    return settings_class


@pytest.mark.parametrize("options_class", OPTIONS_CLASSES)
def test_options_have_exactly_the_fields_of_their_settings(options_class):
    expected = {field.name for field in fields(find_settings_class(options_class))}
    assert set(get_type_hints(options_class)) == expected
    assert not options_class.__required_keys__


def test_replay_options_are_the_arguments_of_finetune():
    parameter_names = set(inspect.signature(finetune).parameters) - {"out", "options"}
    expected = parameter_names | options.FinetuneOptions.__optional_keys__
    assert ReplayOptions.__optional_keys__ == expected
