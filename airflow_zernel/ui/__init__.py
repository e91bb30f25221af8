"""The Training tab. Every Airflow process loads the plugin, and only the API server loads the rest."""

# An attempt's view is the XCom whose key is this and the attempt's id. Later attempts have greater ids.
KEY_PREFIX = "_zernel_view_"
