# Cluster DNS for the kubeadm peer.
apiVersion: v1
kind: List
items:
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: peer-dns}
    subjects: [{kind: ServiceAccount, namespace: kube-system, name: default}]
    roleRef: {kind: ClusterRole, name: view, apiGroup: rbac.authorization.k8s.io}
  - apiVersion: v1
    kind: ConfigMap
    metadata: {namespace: kube-system, name: dns}
    data: {Corefile: ". {\n  kubernetes cluster.local\n  ready\n}\n"}
  - apiVersion: v1
    kind: Service
    metadata: {namespace: kube-system, name: dns}
    spec: {selector: {name: dns}, clusterIP: 10.43.0.10, ports: [{protocol: UDP, port: 53}]}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {namespace: kube-system, name: dns}
    spec:
      selector: {matchLabels: {name: dns}}
      template:
        metadata: {labels: {name: dns}}
        spec:
          dnsPolicy: Default
          containers:
            - name: dns
              image: localhost/peer/coredns:bundled
              workingDir: /etc/dns
              readinessProbe: {periodSeconds: 1, httpGet: {port: 8181, path: /ready}}
              volumeMounts: [{name: corefile, mountPath: /etc/dns}]
          volumes: [{name: corefile, configMap: {name: dns}}]
