"""CI's last line comes from these counts, so no failure may drop out of them."""

import pytest

from devtool.suites import Tally

PASSED = '<testcase classname="a" name="passes"/>'
FAILED = '<testcase classname="a" name="fails"><failure/></testcase>'
SKIPPED = '<testcase classname="a" name="skips"><skipped/></testcase>'


@pytest.mark.parametrize(
    ("cases", "status", "expected"),
    [
        (PASSED * 2, 0, "2 passed, 0 failed"),
        (PASSED + FAILED * 2 + SKIPPED, 1, "1 passed, 2 failed, 1 skipped"),
        (PASSED, -11, "1 passed, 1 failed"),
        (PASSED, None, "1 passed, 1 failed"),
        ("", 0, "0 passed, 1 failed"),
        ("<testcase cut short", 0, "0 passed, 1 failed"),
    ],
)
def test_counts(tmp_path, cases, status, expected):
    report = tmp_path / "report.xml"
    report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    tally = Tally()
    tally.add(report, status)
    assert str(tally) == expected
