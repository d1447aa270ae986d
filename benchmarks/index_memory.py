"""Peak memory of `index` and `search` as the number of rows grows eightfold."""

import tempfile
from pathlib import Path

from harness import get_data_path, save_results, time_learnscope


def measure_peak_memory(row_count: int, tmp_path: Path) -> dict[str, float]:
    words = get_data_path("wikitext2/valid.txt").read_text().split()
    data, out = tmp_path / "rows.txt", tmp_path / "index"
    data.write_text("\n".join(" ".join(words[i * 6 : i * 6 + 6]) for i in range(row_count)))
    index = time_learnscope(
        "index", "--model", "EleutherAI/pythia-14m", "--data", data, "--out", out
    )
    search_arguments = ["search", out, "--text", "The ship sailed at dawn."]
    first_search, second_search = (
        time_learnscope(*search_arguments),
        time_learnscope(*search_arguments),
    )
    return {
        "index_mb": index.peak_mb,
        "first_search_mb": first_search.peak_mb,
        "search_mb": second_search.peak_mb,
    }


if __name__ == "__main__":
    results = {}
    for row_count in (1500, 12_000):
        with tempfile.TemporaryDirectory() as directory:
            results[row_count] = measure_peak_memory(row_count, Path(directory))
    save_results("index_memory", results)
