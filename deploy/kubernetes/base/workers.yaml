# Gives rank 0 a name, for torch.distributed.
apiVersion: v1
kind: Service
metadata: {name: trainer}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: trainer}
---
apiVersion: batch/v1
kind: Job
metadata: {name: trainer}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    metadata:
      labels: {app: trainer}
    spec:
      subdomain: trainer
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Time for a last job.save after SIGTERM.
      terminationGracePeriodSeconds: 120
      containers:
        - name: worker
          image: trainer
          command: [python, train.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: WORLD_SIZE, value: "4"} # as many as there are completions
            - {name: LOCAL_RANK, value: "0"}
            - {name: MASTER_ADDR, value: trainer-0.trainer}
            - {name: MASTER_PORT, value: "29500"}
            - {name: SHARDWELL_ADDRESS, value: "shardwell:7470"}
            - name: SHARDWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: shardwell, key: token}
          resources:
            requests: {cpu: "4", memory: 8Gi}
