"""What to do about each cause."""

from airflow_zernel.core.causes import CAUSES

ADVICE = {cause: treatment.advice for cause, treatment in CAUSES.items()}
