# Services connect here. Each pod has all the rows, so any that is ready can answer.
apiVersion: v1
kind: Service
metadata: {name: shardwell-followers}
spec:
  selector: {app: shardwell-follower}
  # A client that went from one pod to another could meet rows that are a moment older.
  sessionAffinity: ClientIP
  ports:
    - {name: tables, port: 7470}
    - {name: resp, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shardwell-follower}
spec:
  replicas: 2
  # An old pod goes only once a new one has all the tables.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: shardwell-follower}
  template:
    metadata:
      labels: {app: shardwell-follower}
    spec:
      # They would be variables that start with SHARDWELL_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: shardwell-follower}
      containers:
        - name: follower
          image: shardwell
          command: [shardwell, serve, --follow, "shardwell:7470"]
          env:
            - {name: SHARDWELL_LISTEN, value: "0.0.0.0:7470"}
            - {name: SHARDWELL_HTTP, value: "0.0.0.0:7471"}
            - {name: SHARDWELL_RESP, value: "0.0.0.0:6379"}
            # The pods wait for this secret. Once the servers run:
            #   kubectl exec shardwell-0 -- shardwell token create followers --follower > token
            #   kubectl create secret generic shardwell-follower --from-literal=token="$(cat token)"
            - name: SHARDWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: shardwell-follower, key: token}
          ports:
            - {name: tables, containerPort: 7470}
            - {name: http, containerPort: 7471}
            - {name: resp, containerPort: 6379}
          # After a restore, a follower holds the old and the new tables for a while.
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi}
          # It passes while the servers are down, since the follower then serves what it has.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 12
