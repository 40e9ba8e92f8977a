# GRPO on KubeRay: three GPU nodes, and CPU nodes that each run a Docker daemon for the sandboxes.
# It needs the image of launch/Dockerfile, a ReadWriteMany claim named `shared`, and a secret:
#   kubectl create secret generic autocompact --from-env-file=.env
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: autocompact-grpo
spec:
  entrypoint: autocompact run grpo_swegym hardware=three_nodes cluster.sandbox_resource=sandbox
  jobId: autocompact
  backoffLimit: 10  # Each retry starts a new cluster, and resumes from the last checkpoint.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP  # Whoever can submit a job can run code: never expose it.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          terminationGracePeriodSeconds: 900
          containers:
            - name: ray
              image: &image autocompact:0.2.0
              lifecycle:  # The job saves before the head ends, and the learners wait for that.
                preStop: {exec: {command: [ray, job, stop, autocompact]}}
              envFrom:  # W&B and the judge run in the driver, so only the head has their keys.
                - secretRef: {name: autocompact}
              resources:
                limits: {cpu: "16", memory: 128Gi}
              volumeMounts:
                - &shared {name: shared, mountPath: /mnt/shared}
          volumes:
            - &claim {name: shared, persistentVolumeClaim: {claimName: shared}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 900
            containers:
              - name: ray
                image: *image
                lifecycle:
                  preStop: {exec: {command: [sh, -c, "while ray health-check; do sleep 5; done"]}}
                resources:
                  limits: {cpu: "64", memory: 900Gi, nvidia.com/gpu: "8"}
                securityContext:
                  capabilities: {add: [IPC_LOCK]}
                volumeMounts: [*shared]
            volumes: [*claim]
      - groupName: sandbox
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"sandbox\": 1}"'
        template:
          spec:
            automountServiceAccountToken: false
            initContainers:
              - name: docker
                image: docker:28-dind
                restartPolicy: Always  # A sidecar. It listens on a socket in this pod alone.
                args: [dockerd, --host=unix:///run/sandbox/docker.sock]
                securityContext: {privileged: true}
                startupProbe:
                  exec: {command: [docker, --host=unix:///run/sandbox/docker.sock, info]}
                  failureThreshold: 30
                resources:
                  limits: {cpu: "60", memory: 400Gi}
                volumeMounts:
                  - &socket {name: socket, mountPath: /run/sandbox}
                  - {name: images, mountPath: /var/lib/docker}
            containers:
              - name: ray
                image: *image
                env:
                  - {name: DOCKER_HOST, value: "unix:///run/sandbox/docker.sock"}
                resources:
                  limits: {cpu: "4", memory: 32Gi}
                volumeMounts: [*shared, *socket]
            volumes:
              - *claim
              - {name: socket, emptyDir: {}}
              - {name: images, emptyDir: {sizeLimit: 1Ti}}
