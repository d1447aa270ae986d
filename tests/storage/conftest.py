import pytest

import commands


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return commands.write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def get_expected_results(inputs, tmp_path_factory):
    """Return a function from a command's name to its results in one uninterrupted process."""
    output_directory = tmp_path_factory.mktemp("uninterrupted")

    def get_results(name):
        if not (output_directory / name).exists():
            assert commands.run_command(name, inputs, output_directory) == 0
        return commands.read_results(name, output_directory)

    return get_results
