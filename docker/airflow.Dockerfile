# Airflow with the provider. From the project's root:
#
#   docker build -f docker/airflow.Dockerfile -t airflow-zernel .
ARG AIRFLOW_VERSION=3.3.2

FROM apache/airflow:${AIRFLOW_VERSION} AS provider
# The base image sets AIRFLOW_VERSION too. Naming it keeps pip from replacing Airflow.
RUN --mount=type=bind,target=/tmp/project \
    pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" /tmp/project

# For compose.yaml: the example DAGs, and the library that one of them reads its data from.
FROM provider AS examples
RUN --mount=type=bind,target=/tmp/project \
    pip install --no-cache-dir "scikit-learn>=1.5,<2" \
    && /tmp/project/docker/copy-examples /opt/airflow/dags/examples

# The last stage is the one that is built by default.
FROM provider
