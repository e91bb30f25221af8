# The least that Airflow needs in a namespace where it runs training jobs. Drop the kinds and queues that you do not use.
#
#   kubectl apply -n ml -f docker/role.yaml
#   kubectl create rolebinding airflow-zernel -n ml --role airflow-zernel --serviceaccount airflow:airflow-worker
#
# Bind the triggerer's account too, if it has its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-zernel
rules:
  # Records, code and plans
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update, delete]}
  # Secrets are never read back. Services are for kind="Job" only.
  - {apiGroups: [""], resources: [secrets, services], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods, events], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # `patch` is only for changing a waiting job's priority.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes], verbs: [get, list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [list]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch, create, patch]}
  - {apiGroups: [kjobctl.x-k8s.io], resources: [applicationprofiles, jobtemplates, volumebundles], verbs: [get]}
---
# Needed for a TrainJob with a cluster runtime. The other rules turn a misspelt name into an error, not a long wait.
#
#   kubectl create clusterrolebinding airflow-zernel --clusterrole airflow-zernel --serviceaccount airflow:airflow-worker
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-zernel
rules:
  - {apiGroups: [trainer.kubeflow.org], resources: [clustertrainingruntimes], verbs: [get, list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloadpriorityclasses], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list]}
  - {apiGroups: [scheduling.volcano.sh], resources: [queues], verbs: [list]}
