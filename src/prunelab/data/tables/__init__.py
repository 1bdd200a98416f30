"""Reading CSV, spreadsheet, JSON and parquet files as records."""
