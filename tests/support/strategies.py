from hypothesis import strategies as st

from gpustream.records import KINDS, Record
from tests.support.records import tags

AWKWARD = list(" ,=\"'\\\n\r\t\0#%+-@\x1b\x7f\u2028aé漢🙂")

text = st.text(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), max_size=12)
names = text.map(lambda name: "k" + name)
values = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False) | text
records = st.builds(
    Record,
    st.sampled_from(KINDS),
    st.integers(0, 4 * 10**15),
    st.dictionaries(names, text, max_size=3).map(lambda more: tags() | more),
    st.dictionaries(names, values, min_size=1, max_size=4),
)
