"""The station's side of federated training: enrollment, rounds, package downloads, signal sync and consent."""
