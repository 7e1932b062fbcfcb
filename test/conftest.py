def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the random sweeps at full length")
