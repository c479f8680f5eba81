# Start it with: tidegate start --head --config examples/cluster.yaml
version: 1
head_resources: {CPU: 0}
idle_timeout_minutes: 0.5
evacuate_idle_nodes: true
worker_node_types:
  small:
    resources: {CPU: 1, object_store_memory: 200MB}
    max_workers: 4
  large:
    resources: {CPU: 4, object_store_memory: 1GB}
    labels: {size: large}
    max_workers: 1
