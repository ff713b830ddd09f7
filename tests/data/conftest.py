import pytest

import offrl
from tests.data.tables import ROLES


@pytest.fixture
def load(tmp_path):
    def load(text, roles=ROLES, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return offrl.load(tmp_path / name, roles, **options)

    return load
