apiVersion: v1
kind: Service
metadata: {name: shardwell}
spec:
  clusterIP: None
  # The servers need the first one's name before any of them is ready.
  publishNotReadyAddresses: true
  selector: {app: shardwell}
  ports:
    - {name: tables, port: 7470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shardwell}
spec:
  serviceName: shardwell
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: shardwell}
  template:
    metadata:
      labels: {app: shardwell}
    spec:
      # They would be variables that start with SHARDWELL_.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      # SIGTERM hands a server's slots over. What is left after this time stays on its volume.
      terminationGracePeriodSeconds: 900
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: shardwell}
      containers:
        - name: server
          image: shardwell
          command:
            - sh
            - -c
            - |
              if [ "$INDEX" = 0 ]; then exec shardwell serve --servers "$SERVERS"; fi
              exec shardwell serve --join shardwell-0.shardwell:7470
          env:
            - {name: SERVERS, value: "3"} # as many as there are replicas
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: SHARDWELL_LISTEN, value: "0.0.0.0:7470"}
            # The volume itself belongs to root, so the server makes a folder of its own in it.
            - {name: SHARDWELL_DATA, value: /data/server}
            - {name: SHARDWELL_HTTP, value: "0.0.0.0:7471"}
            - name: SHARDWELL_ADVERTISE
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: SHARDWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: shardwell, key: token}
          ports:
            - {name: tables, containerPort: 7470}
            - {name: http, containerPort: 7471}
          volumeMounts:
            - {name: data, mountPath: /data}
          # A server takes its budget from this limit.
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          # With TLS, both probes need `scheme: HTTPS`.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          # It passes while the server reads its data or waits for others, which a restart would not help.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 12
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 48Gi}
