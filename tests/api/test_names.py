import offrl


def test_every_public_name_loads():
    assert [getattr(offrl, name).__name__ for name in dir(offrl)] == sorted(offrl._HOMES)
