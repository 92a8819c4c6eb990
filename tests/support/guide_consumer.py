"""The consumer of the Kafka guide, taken from the guide's own text."""

import re
import threading

from tests.support.prerequisites import ROOT


def _load():
    guide = (ROOT / "docs/guides/kafka-consumer.md").read_text()
    [code] = re.findall(r"<!-- file: consumer.py -->\n```python\n(.*?)```", guide, re.S)
    exec(code, names := {"__name__": "consumer"})
    return names


_GUIDE = _load()


class Table(_GUIDE["AlertTable"]):
    """The guide's table, which notes its reports in place of printing them."""

    def __init__(self):
        super().__init__()
        self.reports = []
        self._stop = threading.Event()

    def report(self, change, alert):
        self.reports.append((alert["values"]["alert_id"], change))

    def ids(self):
        return {alert_id for table in list(self.firing.values()) for alert_id in list(table)}

    def follow(self, brokers, topic):
        arguments = self, brokers, topic, self._stop.is_set
        self._thread = threading.Thread(target=_GUIDE["follow"], args=arguments, daemon=True)
        self._thread.start()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join(60)
