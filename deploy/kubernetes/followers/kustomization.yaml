apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, followers.yaml]
images:
  - {name: shardwell, newTag: 0.1.0}
