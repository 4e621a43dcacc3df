# Outfall beside a tunnel, which owns the route to the target. Workloads reach it as orders-db:5432.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tunnel-outfall
data:
  config.yaml: |
    version: v1
    services:
      - name: orders-db
        target: 192.0.2.10
        via: tun0
        ports:
          - {listenPort: 10001, targetPort: 5432}
        healthCheck: http://orders-db:9002/healthz
---
apiVersion: v1
kind: Service
metadata:
  name: orders-db
spec:
  selector: {app.kubernetes.io/name: tunnel}
  ports:
    - {name: db, port: 5432, targetPort: 10001}
    - {name: health, port: 9002}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tunnel
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tunnel}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tunnel}
    spec:
      # The drain's deadline, 5 minutes by default, and time for the resets and the report.
      terminationGracePeriodSeconds: 315
      automountServiceAccountToken: false
      initContainers:
        - name: outfall
          restartPolicy: Always
          image: localhost/outfall:0.1.0
          args: [run, --config=/etc/outfall/config.yaml]
          env:
            - name: POD_IPS
              valueFrom:
                fieldRef: {fieldPath: status.podIPs}
          # Not /readyz: that waits for tun0, and the tunnel starts only after this probe.
          startupProbe:
            httpGet: {path: /livez, port: 9002}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /servingz, port: 9002}
            periodSeconds: 2
          lifecycle:
            preStop:
              exec:
                command: [/outfall, drain, --hook]
          securityContext:
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, SYS_ADMIN]
          volumeMounts:
            - {name: outfall, mountPath: /etc/outfall, readOnly: true}
      containers:
        - name: tunnel
          image: example.com/tunnel
          lifecycle:
            # Holds the tunnel's SIGTERM back until the drain has ended.
            preStop:
              httpGet: {path: /preshutdown, port: 9002}
          securityContext:
            capabilities:
              add: [NET_ADMIN]
      volumes:
        - name: outfall
          configMap: {name: tunnel-outfall}
