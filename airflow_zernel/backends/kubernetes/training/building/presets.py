"""What clouds ask of a pod for fast GPU networking and for buckets as folders, as their documentation gives it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.training.building.merge import merge
from airflow_zernel.backends.kubernetes.training.building.options import Network
from airflow_zernel.backends.kubernetes.training.building.template import MAIN


@dataclass(frozen=True)
class Preset:
    """What one cloud's GPU network adds to a pod."""

    pod: Object
    networks: list[str] = field(default_factory=list)  # as Google's guides name them, for eth1 onwards
    nccl_script: str | None = None  # which the job has to source


GCS_FUSE_ANNOTATIONS = {
    "gke-gcsfuse/volumes": "true",
    "gke-gcsfuse/cpu-limit": "0",
    "gke-gcsfuse/memory-limit": "0",
    "gke-gcsfuse/ephemeral-storage-limit": "0",
}

_LIBRARIES = {"name": "nvidia-libraries", "mountPath": "/usr/local/nvidia"}
_LIBRARY_PATH = {"name": "LD_LIBRARY_PATH", "value": "/usr/local/nvidia/lib64"}
_GKE = {
    "metadata": {"annotations": {"networking.gke.io/default-interface": "eth0"}},
    "spec": {
        "tolerations": [{"key": "user-workload", "operator": "Equal", "value": "true", "effect": "NoSchedule"}],
        "volumes": [{"name": "nvidia-libraries", "hostPath": {"path": "/home/kubernetes/bin/nvidia"}}],
        "containers": [{"name": MAIN, "env": [_LIBRARY_PATH], "volumeMounts": [_LIBRARIES]}],
    },
}

_TCPXO_DEVICES = [*(f"nvidia{n}" for n in range(8)), "nvidiactl", "nvidia-uvm", "dmabuf_import_helper"]
_TCPXO_ENTRY = "/fts/entrypoint_rxdm_container.sh"
_TCPXO_DAEMON = {
    "name": "tcpxo-daemon",
    "image": "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/tcpgpudmarxd-dev:v1.0.21",
    "restartPolicy": "Always",
    "command": ["/bin/sh", "-c"],
    "args": [f"chmod 755 {_TCPXO_ENTRY} && {_TCPXO_ENTRY} --num_hops=2 --num_nics=8 --uid= --alsologtostderr"],
    "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_BIND_SERVICE"]}},
    "env": [_LIBRARY_PATH],
    "volumeMounts": [
        _LIBRARIES,
        {"name": "host-sys", "mountPath": "/hostsysfs"},
        {"name": "host-proc-sys", "mountPath": "/hostprocsysfs"},
    ],
}
_TCPXO = {
    "metadata": {
        "annotations": {
            "devices.gke.io/container.tcpxo-daemon": "".join(f"- path: /dev/{name}\n" for name in _TCPXO_DEVICES)
        }
    },
    "spec": {
        "volumes": [
            {"name": "host-sys", "hostPath": {"path": "/sys"}},
            {"name": "host-proc-sys", "hostPath": {"path": "/proc/sys"}},
            {"name": "aperture-devices", "hostPath": {"path": "/dev/aperture_devices"}},
        ],
        "initContainers": [_TCPXO_DAEMON],
        "containers": [
            {
                "name": MAIN,
                "env": [
                    {"name": "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY", "value": "/dev/aperture_devices"},
                    {"name": "NCCL_LIB_DIR", "value": "/usr/local/nvidia/lib64"},
                ],
                "volumeMounts": [{"name": "aperture-devices", "mountPath": "/dev/aperture_devices"}],
            }
        ],
    },
}
_RDMA = {
    "spec": {
        "volumes": [{"name": "gib", "hostPath": {"path": "/home/kubernetes/bin/gib"}}],
        "containers": [{"name": MAIN, "volumeMounts": [{"name": "gib", "mountPath": "/usr/local/gib"}]}],
    }
}

_EFA_RESOURCES = {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "5120Mi"}
_EFA = {
    "spec": {
        "containers": [
            {
                "name": MAIN,
                "resources": {"requests": _EFA_RESOURCES, "limits": _EFA_RESOURCES},
                "env": [{"name": "FI_PROVIDER", "value": "efa"}, {"name": "FI_EFA_USE_DEVICE_RDMA", "value": "1"}],
            }
        ]
    }
}

PRESETS = {
    "gke-tcpxo": Preset(
        merge(_GKE, _TCPXO), [f"vpc{n}" for n in range(1, 9)], "/usr/local/nvidia/lib64/nccl-env-profile.sh"
    ),
    "gke-rdma": Preset(
        merge(_GKE, _RDMA), ["gvnic-1", *(f"rdma-{n}" for n in range(8))], "/usr/local/gib/scripts/set_nccl_env.sh"
    ),
    "aws-efa": Preset(_EFA),
}


def network_layer(network: Network) -> Object:
    preset = PRESETS[network.preset]
    pod = preset.pod
    if networks := network.networks or preset.networks:
        interfaces = [{"interfaceName": f"eth{n}", "network": name} for n, name in enumerate(["default", *networks])]
        pod = merge(pod, {"metadata": {"annotations": {"networking.gke.io/interfaces": json.dumps(interfaces)}}})
    if network.image:
        pod = merge(pod, {"spec": {"initContainers": [{"name": _TCPXO_DAEMON["name"], "image": network.image}]}})
    return pod
