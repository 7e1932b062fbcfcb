def pytest_addoption(parser):
    parser.addoption(
        "--long", action="store_true", help="run the slow tests, and the sweeps at full length"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
