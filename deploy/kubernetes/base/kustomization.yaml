apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [servers.yaml, workers.yaml]
secretGenerator:
  # openssl rand -hex 16 | tr -d '\n' > token
  - {name: shardwell, files: [token]}
images:
  - {name: shardwell, newTag: 0.1.0}
  - {name: trainer, newTag: 0.1.0}
