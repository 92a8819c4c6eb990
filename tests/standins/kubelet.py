"""The kubelet's pod-resources service, on gRPC's and protobuf's own libraries."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
# With some that gpustream has no use for. A name that ends in `s` is repeated.
_MESSAGES = {
    "Devices": {"resource_name": _Field.TYPE_STRING, "device_ids": _Field.TYPE_STRING},
    "Container": {
        "name": _Field.TYPE_STRING,
        "devices": "Devices",
        "cpu_ids": _Field.TYPE_INT64,
        "memory": _Field.TYPE_STRING,
        "dynamic_resources": "Claim",
    },
    "Claim": dict.fromkeys(("class_name", "claim_name", "claim_namespace"), _Field.TYPE_STRING)
    | {"claim_resources": "Claimed"},
    "Claimed": dict.fromkeys(
        ("cdi_devices", "driver_name", "pool_name", "device_name"), _Field.TYPE_STRING
    ),
    "Pod": {"name": _Field.TYPE_STRING, "namespace": _Field.TYPE_STRING, "containers": "Container"},
    "Answer": {"pods": "Pod", "later": _Field.TYPE_DOUBLE, "latest": _Field.TYPE_FLOAT},
}


def _answer_class():
    file = descriptor_pb2.FileDescriptorProto(name="api.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), start=1):
            label = _Field.LABEL_REPEATED if key.endswith("s") else _Field.LABEL_OPTIONAL
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=key, number=number, label=label, **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Answer"))


_Answer = _answer_class()


def encode(grants, claims=()):
    answer = _Answer(later=1.5, latest=2.5)
    for namespace, pod, container, driver, pool, device in claims:
        own = answer.pods.add(name=pod, namespace=namespace).containers.add(name=container)
        claim = own.dynamic_resources.add(claim_name="gpus", claim_namespace=namespace)
        claim.claim_resources.add(driver_name=driver, pool_name=pool, device_name=device)
    for namespace, pod, container, resource, device in grants:
        own = answer.pods.add(name=pod, namespace=namespace).containers.add(name=container)
        own.cpu_ids.extend([1, 300, -1])
        own.devices.add(resource_name=resource, device_ids=[device])
    return answer.SerializeToString()


def encode_one_container(resource, devices):
    answer = _Answer()
    answer.pods.add().containers.add().devices.add(resource_name=resource, device_ids=devices)
    return answer.SerializeToString()


def decode(data):
    return [
        (pod.namespace, pod.name, container.name, devices.resource_name, device)
        for pod in _Answer.FromString(data).pods
        for container in pod.containers
        for devices in container.devices
        for device in devices.device_ids
    ]


class Kubelet:
    def __init__(self, socket):
        self.socket, self.grants, self.claims = socket, [], []

    def __enter__(self):
        handler = grpc.unary_unary_rpc_method_handler(lambda *_: encode(self.grants, self.claims))
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", {"List": handler})
        self._server = grpc.server(ThreadPoolExecutor(1), [service])
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()
        return self

    def __exit__(self, *exc_info):
        self._server.stop(None).wait()
