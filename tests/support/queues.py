import math


def take(queue, now=math.inf):
    """Take the next batch as a sink with no limit of its own would."""
    lane = queue.next_lane(now)
    is_merged = lane is queue.alerts and queue.can_merge(now, math.inf)
    return queue.take((lane, queue.events) if is_merged else (lane,), 10**9)
