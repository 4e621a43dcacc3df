# Outfall beside an application, which reaches the target at 127.0.0.1:5432.
apiVersion: v1
kind: ConfigMap
metadata:
  name: application-outfall
data:
  config.yaml: |
    version: v1
    services:
      - name: orders-db
        target: 192.0.2.10
        ports:
          - {listenPort: 5432, targetPort: 5432}
        # Without this, other Pods could use the sidecar through this Pod's address.
        allowFrom: [127.0.0.1/32, "::1/128"]
    drain:
      # No Service routes here, so no node has to catch up.
      quietPeriod: 1s
      deadline: 30s
---
apiVersion: v1
kind: Pod
metadata:
  name: application
spec:
  # The application's time to stop, and then the drain's deadline and 10 s.
  terminationGracePeriodSeconds: 120
  automountServiceAccountToken: false
  initContainers:
    # A native sidecar starts before the application, and gets its SIGTERM after that has ended.
    - name: outfall
      restartPolicy: Always
      image: localhost/outfall:0.1.0
      args: [run, --config=/etc/outfall/config.yaml, --loopback]
      startupProbe:
        httpGet: {path: /readyz, port: 9002}
        periodSeconds: 1
        failureThreshold: 60
      securityContext:
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, NET_RAW, SYS_ADMIN]
      volumeMounts:
        - {name: outfall, mountPath: /etc/outfall, readOnly: true}
  containers:
    - name: application
      image: example.com/application
  volumes:
    - name: outfall
      configMap: {name: application-outfall}
