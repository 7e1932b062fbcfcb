"""What the compiler would do with a call."""

from typing import NamedTuple

from meshattn._compiler import build_plan
from meshattn._ir import Call
from meshattn._native import Error


class Plan(NamedTuple):
    """If the call is not supported, `reason` says why and the other fields are empty."""

    supported: bool
    reason: str = ""
    strategy: str = ""
    order: str = ""
    # These two are for the busiest device.
    bytes_sent: int = 0
    workspace_bytes: int = 0
    # The busiest device's work over the mean.
    imbalance: float = 0.0

    def __str__(self) -> str:
        rows = {"supported": "no", "reason": self.reason}
        if self.supported:
            rows = {
                "supported": "yes",
                "strategy": self.strategy,
                "order": self.order,
                "bytes sent": f"{self.bytes_sent:,}",
                "workspace bytes": f"{self.workspace_bytes:,}",
                "imbalance": f"{self.imbalance:.2f}",
            }
        width = max(map(len, rows))
        return "\n".join(f"{name:{width}}  {value}" for name, value in rows.items())


def make_plan(call: Call, target: str) -> Plan:
    # Most processes never plan, and should not pay for this import.
    import json

    try:
        plan = json.loads(build_plan(call.source(), target))
    except Error as error:
        return Plan(supported=False, reason=str(error))
    (op,) = plan["attention"]
    return Plan(
        supported=True,
        strategy=op["strategy"],
        order=op["order"],
        bytes_sent=plan["bytes_sent"],
        workspace_bytes=plan["workspace_bytes"],
        imbalance=float(plan["imbalance"]),
    )
