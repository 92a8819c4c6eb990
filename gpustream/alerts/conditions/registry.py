"""Maps each kind of condition to the class that evaluates it.

To add a kind, give `Rule` its options in `rules.py`, write its class in this folder, and add a row.
"""

from gpustream.alerts.conditions.absent import AbsentCondition
from gpustream.alerts.conditions.base import Condition
from gpustream.alerts.conditions.diagnosis import DiagnosisCondition
from gpustream.alerts.conditions.event import EventCondition
from gpustream.alerts.conditions.increase import IncreaseCondition
from gpustream.alerts.conditions.level import LevelCondition
from gpustream.alerts.conditions.outlier import OutlierCondition

CONDITIONS: dict[str, type[Condition]] = {
    "above": LevelCondition,
    "below": LevelCondition,
    "bits": LevelCondition,
    "unchanged": LevelCondition,
    "increase": IncreaseCondition,
    "event": EventCondition,
    "outlier": OutlierCondition,
    "absent": AbsentCondition,
    "state": DiagnosisCondition,
}
"""The keys are the values of `Rule.condition`."""
