"""What the Training tab shows, and how it gets into an XCom."""
