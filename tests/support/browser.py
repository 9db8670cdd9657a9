"""What tests of pages share."""

ATTACK = "</script><script>document.title='run'</script><img src=x onerror=document.title='run'>"
