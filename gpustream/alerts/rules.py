"""Defines a rule's options, and checks that those in a pipeline file can be used together."""

import dataclasses
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

from gpustream.fields import lookup
from gpustream.fields.catalog import CATALOG, CLOCK_EVENT_BITS
from gpustream.fields.lookup import FieldName
from gpustream.fields.quantities import Quantity, check_fits, parse_quantity
from gpustream.fields.tag_names import UserTags
from gpustream.options import (
    Duration,
    FromText,
    Link,
    OptionError,
    Options,
    Span,
    between,
    not_empty,
)
from gpustream.records import Action, Entity, Severity, is_job_tag
from gpustream.units import format_duration
from gpustream.wording import hint

Number = int | float

# This maps each kind of condition to the options that it takes and that some other kind does not.
_OF_A_LEVEL = ("for_", "when", "keep_for")
_OF_A_LIMIT = (*_OF_A_LEVEL, "share")
_OF_A_COUNT = ("within", "quiet", "until")
_CONDITIONS = {
    "above": (*_OF_A_LIMIT, "clear"),
    "below": (*_OF_A_LIMIT, "clear"),
    "bits": _OF_A_LIMIT,
    "unchanged": _OF_A_LEVEL,
    "increase": _OF_A_COUNT,
    "event": (*_OF_A_COUNT, "codes", "min_severity", "count", "per_code"),
    "outlier": (*_OF_A_LEVEL, "side", "peers"),
    "absent": (),
}
_OUTLIER_SECONDS = 60.0
SHARE_SPAN = 5
"""`share` is measured over this many times `for`."""
USUAL = "usual"
"""This is the limit of a default rule that compares a GPU with its own past and with its peers."""


class Distance(NamedTuple):
    """This is how far from its peers a value must be to count as an outlier."""

    amount: float
    is_percent: bool

    def at(self, usual: Number) -> float:
        """Return the distance in the field's unit, given the value that is usual among the
        peers."""
        return abs(usual) * self.amount / 100 if self.is_percent else self.amount

    def __str__(self) -> str:
        return f"{show(self.amount)}%" if self.is_percent else show(self.amount)


def _distance(text: str) -> Distance:
    try:
        if 0 < (amount := float(text.removesuffix("%"))) < float("inf"):
            return Distance(amount, text.endswith("%"))
    except ValueError:
        pass
    raise ValueError("expected a share such as 20%, or a number in the field's unit")


def _share(text: str) -> float:
    try:
        if text.endswith("%") and 0 < (percent := float(text[:-1])) <= 100:
            return percent / 100
    except ValueError:
        pass
    raise ValueError("expected a share over 0% and up to 100%, such as 20%")


def _bits(text: str) -> int:
    if text.lower() in CLOCK_EVENT_BITS:
        return CLOCK_EVENT_BITS[text.lower()]
    try:
        bits = int(text, 10 if text.isdecimal() else 0)
    except ValueError:
        raise ValueError(f"not a number or a bit's name; {hint(text, CLOCK_EVENT_BITS)}") from None
    if not 0 < bits < 2**64:
        raise ValueError("a mask is from 1 to 2^64-1")
    return bits


def _limit_field(name: str) -> str:
    is_a_name = re.fullmatch(r"[a-z]\w*", canonical := lookup.canonical(name), re.ASCII)
    if not is_a_name or canonical in (USUAL, "nan", "inf", "infinity", "true", "false"):
        raise ValueError("expected a number, an amount such as 2GiB or 85C, or another field")
    return canonical


def _code(text: str) -> str:
    """Return an event's code in its one spelling, so that `079` and `79` are the same."""
    if any(mark in text for mark in ", "):
        raise ValueError("expected one code; write several as a list, such as [48, 79]")
    return str(int(text)) if text.isascii() and text.isdigit() and len(text) < 10 else text.lower()


Amount = Number | Annotated[float, FromText(parse_quantity)]
Limit = Amount | Annotated[str, _limit_field]
Code = Annotated[str, _code]


class Rise(Options):
    field: FieldName
    """The field that must rise."""
    by: Annotated[Number, between(0)]
    """The amount by which it must rise."""


class When(Options):
    field: str
    """The field to look at. Give exactly one of `above` and `below` with it."""
    above: Amount | None = None
    """The field must be over this value."""
    below: Amount | None = None
    """The field must be under this value."""
    otherwise: Rise | None = None
    """A substitute for a series that has never had `field`. Another field must then rise while the
    rule's own condition holds."""

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise OptionError("needs exactly one of above and below")
        _check_unit(self, "above", "below")


class AlertSettings(Options):
    """These settings can be given for a whole rule, and for single codes of an event."""

    severity: Severity | None = None
    """The alert's severity. Default: `warning`, or the event's severity."""
    action: Action | None = None
    """What the alert advises people to do. Default: no action, or the event's action."""
    message: str | None = None
    """The text of the firing alert. `{value}`, `{limit}`, `{count}` and tags such as `{host}` are
    filled in. Default: the value and the limit, or the event's message."""
    labels: UserTags | None = None
    """More tags for the alert, such as `{team: vision}`, by which pages can be routed."""
    runbook_url: Link | None = None
    """The page that says what to do. Default: a default rule's entry in the on-call guide."""
    count: Annotated[int, between(1)] | None = None
    """With `event`: how many events make the alert fire. More than one needs `within`. Default:
    `1`."""
    within: Span | None = None
    """The time within which the `increase`, or the `count` of events, must come."""
    quiet: Span | None = None
    """With `until: quiet`: the time without a recurrence that resolves the alert. Default:
    `within`, else `15m`."""
    until: Literal["quiet", "reset"] | None = None
    """With `increase` or `event`: what resolves the alert. `reset` waits for a reboot, a reset or
    `gpustream clear`. Default: `reset` for critical events, else `quiet`."""
    unless: tuple[str, ...] | None = None
    """Alerts of this transform that suppress this one while they fire on the same device, such as
    `gpu_lost`, `xid/79` or `nvlink_*`. With the prefix `node:`, the alert may be on the node, or on
    any device if it calls for a reboot. With `any:`, it may be on any device of the host."""
    min_severity: Severity | None = None
    """With `event`: milder events do not count. Default: `info`."""

    def given(self) -> dict[str, Any]:
        """Return the settings that have been set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


PerCode = dict[Code, AlertSettings | bool | Severity]


class RuleSettings(AlertSettings):
    """These are the settings by which `health` lets a default rule be changed."""

    entity: Annotated[tuple[Entity, ...], not_empty] | None = None
    """The entities that the rule applies to. A rule on memory is otherwise on MIG instances and
    partitions too. Default: any."""
    above: Limit | None = None
    """Condition: the value is strictly over this number, amount (as `85C`) or other field."""
    below: Limit | None = None
    """Condition: the value is strictly under this number, amount (as `2GiB`) or other field."""
    clear: Amount | None = None
    """With `above` or `below`: the value that the field must get back to before the alert
    resolves. Default: the limit."""
    bits: Annotated[tuple[Annotated[int, FromText(_bits)], ...], not_empty] | None = None
    """Condition: any of these bits is set. Each is a number, or the name of a clock event
    reason."""
    unchanged: Annotated[int, between(2)] | None = None
    """Condition: this many samples in a row have the same value."""
    for_: Duration | None = None
    """With `above`, `below`, `bits`, `unchanged` or `outlier`: how long the condition must hold
    without a break. The alert fires on the first sample that shows it has. Default: `0`; `1m` for
    `outlier`."""
    share: Annotated[float, FromText(_share)] | None = None
    """With `above`, `below` or `bits`: a condition that comes and goes fires too, once it has held
    for this share, such as `20%`, of five times `for`. Default: it must hold without a break."""
    keep_for: Duration | None = None
    """With the same conditions as `for`: how long the condition must stay away before the alert
    resolves. Once it has come back, that is ten times as long. Default: `0`."""
    when: When | None = None
    """With the same conditions as `for`: a test on another field that must also pass before the
    alert can fire. Default: none."""
    increase: Amount | None = None
    """Condition: a counter grows by at least this much `within` a span."""
    codes: Annotated[tuple[Code, ...], not_empty] | None = None
    """With `event`: the codes that count. Default: all."""
    per_code: PerCode | None = None
    """With `event`, by code: `off`, `on`, a severity, or its own settings. Naming a code overrides
    `codes` and `min_severity`."""


class Rule(RuleSettings):
    name: str
    """The rule's name, which must be unique. Its alerts carry it in their `rule` tag."""
    field: str | None = None
    """The field to look at. Every condition but `event` and `absent` needs it."""
    tags: dict[str, Annotated[tuple[str, ...], not_empty]] | None = None
    """The rule applies only where each of these tags matches a glob, or one of a list, as in
    `{namespace: "team-*"}`. The tags of the job on a GPU count too. Default: everywhere."""
    event: Annotated[str, str.lower] | None = None
    """Condition: `count` events of this name and of one code come `within` a span."""
    absent: Annotated[Duration, between(1, 43200, format_duration)] | None = None
    """Condition: a host or GPU has given no sample for this long."""
    outlier: Annotated[Distance, FromText(_distance)] | None = None
    """Condition: a GPU's value is further than this from its peers' median, as a share such as
    `15%` or in the field's unit."""
    side: Literal["above", "below"] | None = None
    """With `outlier`: the side of the peers that counts. Default: both."""
    peers: Literal["job", "host"] | None = None
    """With `outlier`: whether a GPU in a job is compared with that job's GPUs alone, or with all
    the host's. Default: `job`."""

    def __post_init__(self) -> None:
        conditions = [key for key in _CONDITIONS if getattr(self, key) is not None]
        if len(conditions) != 1:
            raise OptionError(f"a rule needs exactly one of {_listed(list(_CONDITIONS), 'and')}")
        if self.absent:
            self._check_absent()
            return
        if bool(self.event) == bool(self.field):
            problem = "does not go with `event`" if self.event else "is required"
            raise OptionError(problem, "field")
        self._check_options_fit(conditions[0])
        if self.quiet and self.until == "reset":
            raise OptionError("`quiet` needs `until: quiet`; this waits for a reset", "quiet")
        if self.event:
            self._check_event()
            return
        _check_unit(self, "above", "below", "increase", "clear")
        self._check_numeric()
        self._check_level()
        self._check_increase()
        if self.bits and lookup.value_type(self.own_field) in (float, str):
            raise OptionError("`bits` needs a field that holds a mask", "field")

    @property
    def condition(self) -> str:
        """This is the kind of the rule's condition, such as `above`."""
        return next(key for key in _CONDITIONS if getattr(self, key) is not None)

    @property
    def held_for(self) -> float:
        """The condition must hold for this many seconds before the alert fires."""
        return self.for_ or (_OUTLIER_SECONDS if self.outlier else 0.0)

    @property
    def own_field(self) -> str:
        """This is gpustream's name for the rule's field. It is empty if the rule has no field."""
        return lookup.canonical(self.field or "")

    @property
    def limit(self) -> Limit | None:
        """This is the value of `above` or `below`, whichever the rule has."""
        return self.below if self.above is None else self.above

    @property
    def mask(self) -> int:
        """This is all of `bits` as one number."""
        mask = 0
        for bits in self.bits or ():
            mask |= bits
        return mask

    def is_in_scope(self, tags: Mapping[str, str]) -> bool:
        """Return whether the rule applies to a record with these tags."""
        return all(
            tag in tags and any(fnmatchcase(tags[tag], glob) for glob in globs)
            for tag, globs in (self.tags or {}).items()
        )

    @property
    def is_about_jobs(self) -> bool:
        """This is true if the rule applies only to some jobs, so that it is no rule on the node."""
        return any(map(is_job_tag, self.tags or ()))

    @property
    def names_job_tags(self) -> bool:
        """This is true if the rule's scope or message has a tag that comes from a job."""
        return self.is_about_jobs or any(
            map(is_job_tag, re.findall(r"\{(\w+)", self.message or ""))
        )

    def all_labels(self) -> set[str]:
        """Return the names of the labels that any alert of this rule can have."""
        settings = self, *map(as_settings, (self.per_code or {}).values())
        return {name for each in settings for name in each.labels or ()}

    def fields(self) -> dict[tuple[str, ...], str]:
        """Return each field that the rule reads, keyed by the path of the option that names it."""
        named: dict[tuple[str, ...], object] = {
            ("field",): self.own_field,
            (self.condition,): self.limit,
            ("when", "field"): self.when and lookup.canonical(self.when.field),
        }
        return {
            place: name
            for place, name in named.items()
            if isinstance(name, str) and name not in ("", USUAL)
        }

    def can_judge(self, fields: set[str]) -> bool:
        """Return whether samples with these fields are enough for the rule to fire."""
        return fields.issuperset(self.fields().values())

    def for_code(self, code: str) -> "Rule | None":
        """Return the rule with one code's settings applied, or None if the rule ignores that
        code."""
        setting = (self.per_code or {}).get(code)
        changes = as_settings(setting or False).given()
        # Naming a code turns it on, unless its only setting says what suppresses it.
        is_wanted = bool(setting) and changes.keys() != {"unless"}
        if setting is False or not (is_wanted or self.codes is None or code in self.codes):
            return None
        implied: dict[str, Any] = {"codes": None, "min_severity": None} if is_wanted else {}
        if "labels" in changes:
            changes["labels"] = (self.labels or {}) | changes["labels"]
        if "quiet" in changes:
            implied["until"] = "quiet"
        return dataclasses.replace(self, per_code=None, **implied | changes) if setting else self

    def _check_options_fit(self, condition: str) -> None:
        """Refuse any option that does not go with the rule's kind of condition."""
        for key in self.given():
            takers = [f"`{other}`" for other, keys in _CONDITIONS.items() if key in keys]
            if takers and key not in _CONDITIONS[condition]:
                key = key.removesuffix("_")
                other = {"within": "for", "for": "within"}.get(key)
                advice = f"; did you mean `{other}`?" if other else ""
                raise OptionError(f"`{key}` goes with {_listed(takers, 'or')}{advice}", key)

    def _check_absent(self) -> None:
        if self.field:
            raise OptionError("`absent` is about whole samples, and takes no field", "field")
        self._check_options_fit("absent")
        if {*(self.entity or ())} - {"node", "gpu", "nvswitch"}:
            raise OptionError(
                "`absent` is for node, gpu and nvswitch; others come and go", "entity"
            )

    def _check_event(self) -> None:
        if (self.count or 1) > 1 and not self.within:
            raise OptionError("`count` needs `within`, such as 10m", "count")
        for code in self.per_code or ():
            try:
                self.for_code(code)
            except OptionError as error:
                raise OptionError(str(error), "per_code", code, *error.place) from None

    def _check_numeric(self) -> None:
        for place, name in self.fields().items():
            if lookup.value_type(name) is str:
                raise OptionError(f"{name} holds text, and a rule needs a number", *place)

    def _check_level(self) -> None:
        if self.share and not self.for_:
            raise OptionError("`share` needs `for`, such as 1m", "share")
        if self.clear is None or (limit := self.limit) is None:
            return
        if isinstance(limit, str):
            raise OptionError("`clear` needs a limit that is a number", "clear")
        if self.above is not None and self.clear > limit:
            raise OptionError("must not be higher than `above`", "clear")
        if self.below is not None and self.clear < limit:
            raise OptionError("must not be lower than `below`", "clear")

    def _check_increase(self) -> None:
        if self.increase is None:
            return
        if self.increase <= 0:
            raise OptionError("must be more than 0", "increase")
        if not self.within:
            raise OptionError("`increase` needs `within`, such as 10m", "increase")
        if self.own_field in CATALOG and CATALOG[self.own_field].nature != "counter":
            raise OptionError("`increase` needs a counter, and this field is not one", "field")


def as_settings(setting: AlertSettings | bool | Severity) -> AlertSettings:
    """Return the settings that `on`, or a bare severity, is short for."""
    if isinstance(setting, AlertSettings):
        return setting
    return AlertSettings() if isinstance(setting, bool) else AlertSettings(severity=setting)


def _check_unit(options: Rule | When, *keys: str) -> None:
    """Refuse an amount, or a DCGM or RDC name, whose unit is not that of the records."""
    for key in keys:
        if isinstance(amount := getattr(options, key), Quantity):
            try:
                check_fits(amount, lookup.canonical(options.field or ""))
            except ValueError as error:
                raise OptionError(str(error), key) from None
    found = lookup.find(options.field or "")
    if found and found[1] and found[1].link is not None and not found[1].unit:
        message = f"that name is of link {found[1].link} alone, and a rule is on every link"
        raise OptionError(f"{message}; write field: {found[0].name}", "field")
    if not found or not found[1] or not (unit := found[1].unit):
        return
    converted = "".join(
        f", {key}: "
        f"{show(number if isinstance(number, Quantity) else Fraction(str(number)) * unit.size)}"
        for key in keys
        if isinstance(number := getattr(options, key), Number)
    )
    raise OptionError(
        f"{found[1].program} counts this in {unit.name}, but records hold gpustream's unit; "
        f"write field: {found[0].name}{converted}",
        "field",
    )


def _listed(words: list[str], last: str) -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else words[0]


def show(number: Number | Fraction) -> str:
    """Format a number for a message, with no decimal point if it is whole."""
    if isinstance(number, Quantity):
        return number.text
    whole = number == int(number) and abs(int(number)) < 2**64
    return str(int(number)) if whole else f"{float(number):.10g}"
