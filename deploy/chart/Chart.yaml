apiVersion: v2
name: outfall
description: An egress gateway whose proxies roll without losing a connection
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [egress, gateway, ebpf]
