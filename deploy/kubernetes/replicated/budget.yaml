apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shardwell}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: shardwell}
