apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shardwell}
spec:
  template:
    spec:
      containers:
        - name: server
          command: [shardwell, serve, --servers, $(SERVERS), --replicas, "2"]
          env:
            # An etcd of your own, not the one of Kubernetes.
            - {name: SHARDWELL_ETCD, value: "http://etcd:2379/shardwell"}
            - name: SHARDWELL_MACHINE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
