# docs/kubernetes.md has an example of a whole values file.

image:
  # Build infra/Dockerfile, add your tools to it, and push it to a registry of your own.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of turngate.toml, of up to 250 KiB. A change to it replaces the pods, one at a time.
config: ""

# Variables that are not secret, for every process. docs/reference/settings.md lists them.
env: {}

# Names of Secrets that you have made. Each of their keys becomes a variable of every process.
secrets: []

# For every process, such as for certificates that a variable names.
volumes: []
volumeMounts: []

# One that you have made, such as for a cloud role that may use the bucket.
serviceAccountName: default

migration:
  createBucket: false
  resources: {}

api:
  replicas: 2
  # Also serve the Responses API and chats in the browser.
  http: true
  # An API process waits up to ten minutes for its HTTP answers in flight.
  terminationGracePeriodSeconds: 660
  # More Secrets, for these pods only.
  secrets: []
  resources:
    requests: { cpu: 500m, memory: 512Mi }
  podAnnotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "7471"
  nodeSelector: {}
  tolerations: []

worker:
  # A worker that dies is noticed by another, so keep at least two.
  replicas: 2
  # Keeps the workers on this tag while `image.tag` moves the API to a new release.
  imageTag: ""
  # Let workers make the namespaces that a sandbox needs. It weakens their containers: see docs/sandbox.md.
  sandbox: false
  # A worker waits for its calls in flight, and a model call may take an hour.
  terminationGracePeriodSeconds: 3660
  secrets: []
  # Sandboxes keep their folders in memory, and need much more: see docs/sandbox.md.
  resources:
    requests: { cpu: "1", memory: 1Gi }
  podAnnotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "7471"
  nodeSelector: {}
  tolerations: []
