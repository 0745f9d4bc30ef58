"""The forecast's outputs: text formats, HTTP, MQTT, metrics and the station's page."""

import csv
import io


def escape_csv_cell(text: str) -> str:
    """Quote `text` for CSV, and prefix it so that a spreadsheet does not evaluate it as a formula."""
    if text.startswith(("=", "+", "-", "@", "\t", "\r")):
        text = f"'{text}"
    line = io.StringIO()
    csv.writer(line).writerow([text])
    return line.getvalue().removesuffix("\r\n")
