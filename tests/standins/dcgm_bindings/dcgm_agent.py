"""What gpustream uses of DCGM's module of this name, over a socket to the stand-in engine."""
# ruff: noqa: N802

import json
import socket
import threading
from types import SimpleNamespace as Struct

from dcgm_structs import Content, DCGMError

_DISCONNECTED = -21
_turn = threading.Lock()


def _ask(handle, *request):
    try:
        with _turn:
            handle.write(json.dumps(request).encode() + b"\n")
            handle.flush()
            code, answer = json.loads(handle.readline())
    except (OSError, ValueError):
        raise DCGMError(_DISCONNECTED) from None
    if code:
        raise DCGMError(code)
    return answer


def _value(field, status, time_us, value):
    kind, member = {int: ("i", "i64"), float: ("d", "dbl"), str: ("s", "str")}[type(value)]
    content = Content(**{member: value.encode() if kind == "s" else value})
    return Struct(fieldId=field, status=status, ts=time_us, fieldType=ord(kind), value=content)


def dcgmInit():
    pass


def dcgmConnect_v2(address, settings):
    assert not settings.persistAfterDisconnect
    try:
        return socket.create_connection(tuple(address.split(":"))).makefile("rwb")
    except OSError:
        raise DCGMError(_DISCONNECTED) from None


def dcgmDisconnect(handle):
    handle.close()


def dcgmGetEntityGroupEntities(handle, kind, flags):
    return _ask(handle, "entities", kind)


def dcgmGetDeviceAttributes(handle, gpu):
    return Struct(identifiers=Struct(**_ask(handle, "identifiers", gpu)))


def dcgmGetGpuInstanceHierarchy(handle):
    entries = [
        Struct(
            entity=Struct(entityGroupId=4, entityId=number),
            parent=Struct(entityId=gpu),
            info=Struct(nvmlInstanceId=own),
        )
        for number, gpu, own in _ask(handle, "hierarchy")
    ]
    # Each has one compute instance, with the same id.
    entries += [
        Struct(entity=Struct(entityGroupId=5, entityId=one.entity.entityId), parent=one.entity)
        for one in entries
    ]
    return Struct(count=len(entries), entityList=entries)


def dcgmGetNvLinkLinkStatus(handle):
    found = _ask(handle, "links")
    gpus, switches = (
        [Struct(entityId=number, linkState=states) for own, number, states in found if own == kind]
        for kind in (1, 3)
    )
    return Struct(numGpus=len(gpus), gpus=gpus, numNvSwitches=len(switches), nvSwitches=switches)


def dcgmGroupCreate(handle, kind, name):
    return _ask(handle, "create", "groups", name, [])


def dcgmGroupAddEntity(handle, group, kind, number):
    _ask(handle, "add_entity", group, kind, number)


def dcgmGroupDestroy(handle, group):
    _ask(handle, "destroy", "groups", group)


def dcgmFieldGroupCreate(handle, ids, name):
    return _ask(handle, "create", "field_groups", name, ids)


def dcgmFieldGroupDestroy(handle, fields):
    _ask(handle, "destroy", "field_groups", fields)


def dcgmWatchFields(handle, group, fields, interval_us, age, count):
    _ask(handle, "watch", group, fields, interval_us)


def dcgmUnwatchFields(handle, group, fields):
    _ask(handle, "unwatch", group, fields)


def dcgmUpdateAllFields(handle, wait):
    _ask(handle, "entities", 0)


def dcgmFieldValueEntityEnumeration_f(callback):
    return callback


def dcgmGetValuesSince_v2(handle, group, fields, cursor, callback, data):
    found, cursor = _ask(handle, "since", group, fields, cursor)
    for kind, number, *value in found:
        callback(kind, number, [_value(*value)], 1, data)
    return cursor


def dcgmEntityGetLatestValues(handle, kind, number, ids):
    return [_value(*one) for one in _ask(handle, "latest", kind, number, ids, False)]


def dcgmEntitiesGetLatestValues(handle, entities, ids, flags):
    [pair] = entities
    found = _ask(handle, "latest", pair.entityGroupId, pair.entityId, ids, flags == 1)
    return [_value(*one) for one in found]
