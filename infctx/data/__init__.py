"""Turn source files into training samples. Start at `prepare.prepare_data`, or at `streaming.StreamedData`."""
