import pytest

import trainers


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return trainers.save_base(tmp_path_factory.mktemp("base"))
