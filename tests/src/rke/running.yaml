# RKE's own objects under their names, and two applications. PREFIX and LAST_NODE are filled in.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: system:node
  annotations: {rbac.authorization.kubernetes.io/autoupdate: 'false'}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:node'}
subjects: [{kind: Group, name: 'system:nodes'}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: proxy-role-binding-kubernetes-master}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:kubelet-api-admin'}
subjects: [{kind: User, name: kube-apiserver}]
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: rke-job-deployer, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: job-deployer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: rke-job-deployer, namespace: kube-system}]
---
{apiVersion: v1, kind: Secret, metadata: {name: full-cluster-state, namespace: kube-system}, stringData: {full-cluster-state: '{}'}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: canal-config, namespace: kube-system}
data: {net-conf.json: '{"Network": "10.42.0.0/16", "Backend": {"Type": "vxlan"}}'}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: canal, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: canal}}
  template:
    metadata: {labels: {k8s-app: canal}}
    spec:
      hostNetwork: true
      hostPID: true
      terminationGracePeriodSeconds: 0
      tolerations: [{operator: Exists}]
      containers:
        - name: kube-flannel
          image: site.invalid/shop:1
          securityContext: {privileged: true}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: PATH, value: '/bin:/usr/bin:/usr/sbin'}
          command: [nsenter, -t, '1', -m, --, /usr/bin/python3, /lab/guest/rke/flanneld.py, $(NODE), PREFIX/etc/kubernetes/ssl, 'PREFIX']
          readinessProbe: {tcpSocket: {port: 9099}, periodSeconds: 2}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: coredns, namespace: kube-system}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: 'system:coredns'}
rules:
  - {apiGroups: [''], resources: [endpoints, services, pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: 'system:coredns'}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: 'system:coredns'}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    .:53 {
        errors
        ready
        kubernetes cluster.local in-addr.arpa ip6.arpa
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec:
  selector: {matchLabels: {k8s-app: kube-dns}}
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec:
      serviceAccountName: coredns
      dnsPolicy: Default
      # As RKE's does, so a cordon does not keep it off.
      tolerations: [{operator: Exists, effect: NoSchedule}]
      nodeSelector: {node-role.kubernetes.io/worker: 'true'}
      volumes: [{name: config-volume, configMap: {name: coredns}}]
      containers:
        - name: coredns
          image: rancher/mirrored-coredns-coredns:1
          command: [/coredns]
          args: [-conf, /etc/coredns/Corefile]
          volumeMounts: [{name: config-volume, mountPath: /etc/coredns}]
          ports: [{containerPort: 53, name: dns, protocol: UDP}, {containerPort: 53, name: dns-tcp, protocol: TCP}]
          readinessProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.43.0.10
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}, {name: metrics, port: 9153}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 0
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      # It serves until it is killed, which gives the nodes time to drop it.
      terminationGracePeriodSeconds: 5
      nodeSelector: {node-role.kubernetes.io/worker: 'true'}
      containers:
        - name: main
          image: site.invalid/shop:1
          command: [sh, -c, 'echo open >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shop}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: shop}}}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec: {type: NodePort, selector: {app: shop}, ports: [{port: 8080, nodePort: 30080}]}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: till}
spec:
  capacity: {storage: 1Mi}
  accessModes: [ReadWriteOnce]
  local: {path: /var/log}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [LAST_NODE]}]}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: till}
spec:
  selector: {matchLabels: {app: till}}
  volumeClaimTemplates: [{metadata: {name: till}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}]
  template:
    metadata: {labels: {app: till}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: site.invalid/shop:1
          command: [sh, -c, 'echo started >>/till/starts; exec sleep 1000000']
          volumeMounts: [{name: till, mountPath: /till}]
---
{apiVersion: v1, kind: Secret, metadata: {name: shop}, stringData: {password: open-sesame}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: deployer}}
