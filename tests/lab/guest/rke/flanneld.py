"""Does on a real flannel.1 what flanneld does: python3 flanneld.py NODE KEY_DIRECTORY PREFIX"""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.request

node, keys, prefix = sys.argv[1], sys.argv[2], sys.argv[3]
KEY = "flannel.alpha.coreos.com/"
tls = ssl.create_default_context(cafile=f"{keys}/kube-ca.pem")
tls.verify_flags = ssl.VERIFY_DEFAULT
tls.load_cert_chain(f"{keys}/kube-node.pem", f"{keys}/kube-node-key.pem")


def sh(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def api(path, patch=None):
    request = urllib.request.Request(f"https://127.0.0.1:6443/api/v1/{path}", method="PATCH" if patch else "GET")
    request.add_header("Content-Type", "application/merge-patch+json")
    return json.load(urllib.request.urlopen(request, patch and json.dumps(patch).encode(), 5, context=tls))


own = api(f"nodes/{node}")
pods, address = own["spec"]["podCIDR"], own["status"]["addresses"][0]["address"]
sh(f"""ip link show flannel.1 2>/dev/null || ip link add flannel.1 mtu 1450 type vxlan id 1 dev eth0 local {address} dstport 8472 nolearning
ip address replace {pods.split('/')[0]}/32 dev flannel.1
ip link set flannel.1 up
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
ip route replace 10.43.0.0/16 dev eth0
if iptables -N FLANNEL-FWD; then
  iptables -A FLANNEL-FWD -s 10.42.0.0/16 -j ACCEPT
  iptables -A FLANNEL-FWD -d 10.42.0.0/16 -j ACCEPT
  iptables -A FORWARD -j FLANNEL-FWD
  iptables -t nat -N FLANNEL-POSTRTG
  iptables -t nat -A FLANNEL-POSTRTG -s 10.42.0.0/16 ! -d 10.42.0.0/16 -j MASQUERADE
  iptables -t nat -A POSTROUTING -j FLANNEL-POSTRTG
fi""")
mac = sh("cat /sys/class/net/flannel.1/address")
annotations = {"kube-subnet-manager": "true", "backend-type": "vxlan", "public-ip": address, "backend-data": '{"VNI":1,"VtepMAC":"%s"}' % mac}
api(f"nodes/{node}/status", {"metadata": {"annotations": {KEY + name: value for name, value in annotations.items()}}})

if not os.path.exists("/opt/cni/bin/bridge"):
    shutil.copytree("/lab/tools/cni", "/opt/cni/bin", dirs_exist_ok=True)
os.makedirs("/etc/cni/net.d", exist_ok=True)
addresses = {"type": "host-local", "subnet": pods, "dataDir": f"{prefix}/var/lib/cni/networks"}
bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "mtu": 1450, "ipam": addresses}
with open("/etc/cni/net.d/10-canal.conflist", "w") as file:
    json.dump({"cniVersion": "0.3.1", "name": "k8s-pod-network", "plugins": [bridge]}, file)

# Its readiness probe connects here.
ready = socket.create_server(("", 9099), backlog=4096)

known = {}
while True:
    try:
        nodes = api("nodes")["items"]
    except OSError:
        nodes = []
    for other in nodes:
        said = other["metadata"].get("annotations", {})
        name, end = other["metadata"]["name"], (said.get(KEY + "backend-data"), said.get(KEY + "public-ip"))
        if name != node and all(end) and known.get(name) != end:
            theirs, mac = other["spec"]["podCIDR"], json.loads(end[0])["VtepMAC"]
            first = theirs.split("/")[0]
            sh(f"""ip neighbour replace {first} lladdr {mac} dev flannel.1 nud permanent
                bridge fdb replace {mac} dev flannel.1 dst {end[1]} self permanent
                ip route replace {theirs} via {first} dev flannel.1 onlink""")
            known[name] = end
    time.sleep(0.5)
