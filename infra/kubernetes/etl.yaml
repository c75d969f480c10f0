# A Dask cluster, and a Prefect worker that starts builds on it. Put your own image in place of `shard-etl`.
# The secret `etl-environment` holds PREFECT_API_URL, and the store's credentials unless the pods' identity gives them.
apiVersion: v1
kind: Service
metadata:
  name: etl-scheduler
spec:
  selector: {app: shard-etl, role: scheduler}
  ports:
    - {name: dask, port: 8786}
---
# Dask runs whatever it is sent, so only these pods may reach one another.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etl-only
spec:
  podSelector:
    matchLabels: {app: shard-etl}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: shard-etl}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etl-scheduler
spec:
  replicas: 1
  selector:
    matchLabels: {app: shard-etl, role: scheduler}
  template:
    metadata:
      labels: {app: shard-etl, role: scheduler}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: scheduler
          image: shard-etl
          args: [dask, scheduler, --port, "8786", --dashboard-address, "127.0.0.1:8787"]
          envFrom:
            - secretRef: {name: etl-environment}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etl-worker
spec:
  replicas: 16
  selector:
    matchLabels: {app: shard-etl, role: worker}
  template:
    metadata:
      labels: {app: shard-etl, role: worker}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: worker
          image: shard-etl
          args: [dask, worker, "tcp://etl-scheduler:8786", --nthreads, "1", --memory-limit, 4GiB, --no-dashboard]
          envFrom:
            - secretRef: {name: etl-environment}
          resources:
            requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 8Gi}
            limits: {memory: 4Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etl-prefect-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app: shard-etl, role: prefect-worker}
  template:
    metadata:
      labels: {app: shard-etl, role: prefect-worker}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: prefect-worker
          image: shard-etl
          args: [prefect, worker, start, --pool, etl, --type, process, --limit, "5"]
          envFrom:
            - secretRef: {name: etl-environment}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
