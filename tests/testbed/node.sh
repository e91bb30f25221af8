#!/usr/bin/env bash
# One Kubernetes node: containerd and a kubelet, with a disk that outlasts a power cut. Needs cgroup v1.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
name=$1 address=$2 mac=$3
dir=$TESTBED_STATE/kubernetes/$name
export PATH=$PATH:$TESTBED/kubernetes/bin
export GOGC=300 # Memory is cheaper here than processor time.
cd "$dir"

# The kubelet manages the control groups that it starts in, so each boot gets fresh ones.
if [ "${4:-}" != confined ]; then
  while read -r parent; do
    group=$(mktemp -d "$parent/$name-XXXX")
    for file in cpuset.cpus cpuset.mems; do [ ! -e "$group/$file" ] || cat "$parent/$file" >"$group/$file"; done
    echo $$ >"$group/cgroup.procs"
  done <"$TESTBED_STATE/cgroups"
  exec unshare --cgroup "$0" "$@" confined
fi

ip link add br0 address "$mac" type bridge
ip link set ens5 master br0
ip addr add "10.77.0.$address/24" dev br0
ip link set br0 up

# Give the node private copies of everything it would otherwise change on the machine.
mkdir -p cni disk/{lib,log}
for folder in lib log; do mount --bind "disk/$folder" "/var/$folder"; done
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for controller in cpu cpuacct cpuset memory devices freezer blkio pids; do
  mkdir /sys/fs/cgroup/$controller
  mount -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
done
mkdir /sys/fs/cgroup/systemd
mount -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
  echo "${setting#*=}" >"$(basename "${setting%=*}")"
  mount --bind "$(basename "${setting%=*}")" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

# Every container sees the machine's /usr and the training environment, so images stay tiny.
ctr oci spec | python3 "$here/image.py" spec /usr "$TESTBED/train" >base-spec.json
cat >cni/10-bridge.conflist <<JSON
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "br0",
  "ipam": {"type": "host-local", "subnet": "10.77.0.0/24",
           "rangeStart": "10.77.0.$((address + 1))", "rangeEnd": "10.77.0.$((address + 59))"}}]}
JSON
cat >containerd.toml <<TOML
version = 2
[plugins."io.containerd.internal.v1.opt"]
  path = "/run/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "testbed.invalid/pause:1"
  restrict_oom_score_adj = true
  disable_hugetlb_controller = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$dir/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "$dir/base-spec.json"
TOML
containerd --config containerd.toml &
until ctr version &>/dev/null; do sleep 0.2; done
for image in pause train; do
  python3 "$here/image.py" image "testbed.invalid/$image:1" "$TESTBED/train/bin" |
    ctr --namespace k8s.io images import -
done

: >resolv.conf
cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
clusterDNS: [10.77.0.1]
clusterDomain: cluster.local
resolvConf: $dir/resolv.conf
failSwapOn: false
makeIPTablesUtilChains: false
featureGates: {KubeletInUserNamespace: true}
evictionHard: {memory.available: 100Mi}
maxPods: 55
nodeLeaseDurationSeconds: 16 # It is renewed four times in that time.
imageGCHighThresholdPercent: 100
YAML
kubelet --config kubelet.yaml --kubeconfig ../kubeconfig --node-ip "10.77.0.$address" --housekeeping-interval 30s &
while :; do sleep 3600 & wait; done
