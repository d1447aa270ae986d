"""Accuracy of trained calculator models on DeepMind's test files. Pass their directories."""

import sys
from pathlib import Path

from harness import get_data_path, save_results
from learnscope.studies.calculator.evaluate import evaluate_file

if __name__ == "__main__":
    files = sorted(get_data_path("probability").glob("*polate/*.txt"), reverse=True)
    results = {
        Path(model).name: {file.stem: evaluate_file(file, model).estimate for file in files}
        for model in sys.argv[1:]
    }
    save_results("calculator_accuracy", results)
