apiVersion: v2
name: planekeeper
description: Rotates the etcd encryption keys of Kubernetes control planes that run as pods
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
keywords: [etcd, encryption, kms, key-rotation, hosted-control-planes]
