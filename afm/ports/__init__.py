"""What each service does, as a Protocol and its records, which mirror protos/afm/v1 field by field."""
