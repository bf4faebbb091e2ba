# What the stand-in for RKE holds: RKE's own objects, cut down to their names and selectors, and an application.
apiVersion: v1
kind: Node
metadata: {name: lost, labels: {node-role.kubernetes.io/worker: 'true'}}
spec: {providerID: 'lab://lost'}
status:
  addresses: [{type: InternalIP, address: ADDRESS}]
  nodeInfo: {kubeletVersion: KUBERNETES}
---
apiVersion: v1
kind: Node
metadata: {name: node1, labels: {node-role.kubernetes.io/worker: 'true', rack: north}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: rke-job-deployer, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: job-deployer
  annotations: {rbac.authorization.kubernetes.io/autoupdate: 'false'}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'cluster-admin'}
subjects: [{kind: ServiceAccount, name: rke-job-deployer, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: system:node
  annotations: {rbac.authorization.kubernetes.io/autoupdate: 'false'}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:node'}
subjects: [{kind: Group, name: 'system:nodes'}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: canal, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: canal}}
  template:
    metadata: {labels: {k8s-app: canal}}
    spec:
      nodeName: node1
      tolerations: [{operator: Exists}]
      containers: [{name: main, image: 'localhost/rke/canal:1', command: [sleep, '1000000']}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-dns}}
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec:
      nodeName: node1
      tolerations: [{operator: Exists}]
      containers: [{name: main, image: 'localhost/rke/coredns:1', command: [sleep, '1000000']}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns-autoscaler, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: coredns-autoscaler}}
  template:
    metadata: {labels: {k8s-app: coredns-autoscaler}}
    spec:
      nodeName: node1
      tolerations: [{operator: Exists}]
      containers: [{name: main, image: 'localhost/rke/autoscaler:1', command: [sleep, '1000000']}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.43.0.10
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}, {name: metrics, port: 9153}]
---
# Nothing serves it, as after a restore at a site that lacks its image.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec:
  service: {name: metrics-server, namespace: kube-system}
  group: metrics.k8s.io
  version: v1beta1
  insecureSkipTLSVerify: true
  groupPriorityMinimum: 100
  versionPriority: 100
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop, namespace: default}
spec:
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: 'WORKLOAD_IMAGE', command: [sleep, '1000000']}]
---
{apiVersion: v1, kind: Secret, metadata: {name: shop}, stringData: {password: open-sesame}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: deployer}}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata: {name: deployer, annotations: {kubernetes.io/service-account.name: deployer}}
