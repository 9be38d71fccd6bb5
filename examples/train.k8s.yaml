# Name your image, and a ReadWriteMany claim for the checkpoints. Then:
#   kubectl apply -f examples/train.k8s.yaml
#   printf 'stringData: {secret: "%s"}' "$(openssl rand -hex 32)" |
#     kubectl patch secret train --patch-file /dev/stdin
apiVersion: v1
kind: Secret
metadata:
  name: train
# Its value comes from the second command, so that no file holds it. The pods wait until it has one.
---
# The collectives' own traffic is not authenticated, so only the job's pods may reach its pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {batch.kubernetes.io/job-name: train}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: train}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # Headless: it only gives each pod a name, such as train-0.train.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed # Each pod gets its number in JOB_COMPLETION_INDEX.
  completions: 4
  parallelism: 4
  podReplacementPolicy: Failed # So that two pods never have one number.
  successPolicy: # A pod that is replaced just as training ends need not wait for a finished job.
    rules: [{succeededIndexes: "0"}]
  backoffLimit: 12
  podFailurePolicy:
    rules: # A preemption is no failure.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # From SIGTERM to SIGKILL: the time to save.
      containers:
        - name: train
          image: your-image
          # It goes on with as few as two pods, and grows when the others are replaced.
          command: [dpjax, run, --nodes, "2:4"]
          args: [examples/mnist.py, --checkpoint-dir, /runs/mnist]
          env:
            - {name: WORLD_SIZE, value: "4"} # The number of pods.
            - {name: DPJAX_COORDINATOR, value: "train-0.train:29400"}
            - name: DPJAX_SECRET
              valueFrom:
                secretKeyRef: {name: train, key: secret}
          resources:
            limits: {nvidia.com/gpu: 8}
            requests: {cpu: "64", memory: 256Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
        - name: shared-memory # NCCL needs more than a container's 64 MB.
          emptyDir: {medium: Memory}
