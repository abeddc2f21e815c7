apiVersion: v2
name: turngate
description: Turngate's API and workers. Postgres, Temporal and S3 are the operator's own.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
