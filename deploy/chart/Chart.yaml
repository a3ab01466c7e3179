apiVersion: v2
name: rowsift
description: Rowsift's services behind one gRPC address, with workers as Kubernetes Jobs and the store on S3.
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars, a sleep before stopping, and retries for each index of a Job.
kubeVersion: ">=1.30.0-0"
