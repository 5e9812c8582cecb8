"""Text in which tokenizers' rules differ."""

MULTILINGUAL = [
    "Hello, world! I'm sure they'RE fine, and we'll see: it's JSONParser's HTTPServer.",
    "Größe, naïve café, ¿qué tal? Příliš žluťoučký kůň. ÉCOLE Élève",
    "Съешь ещё этих мягких булок. Ελληνικά: καλημέρα κόσμε",
    "我想在2026年学习日本語と한국어、ありがとう。",
    "مرحبا بالعالم ١٢٣ שלום עולם",
    "नमस्ते दुनिया, สวัสดีชาวโลก, வணக்கம்",
    "🦙🚀 👩\u200d👩\u200d👧 ✅ ½ x² 1 22 333 4444 1234567 3.14159 1,000",
    "def f(x):\n\tif x  >=  10:\r\n        return a/b//c  # why?\n\n\n   ",
    "  two spaces first, and                   nineteen\u00a0within \n last ",
]
