// Writes a Windows batch file that runs a command.

/**
 * cmd reads a batch file in the console's code page, which is seldom UTF-8. A name that is not ASCII is nearly always
 * the user's, so the home folder is left to a variable. For any other, the code page is changed while its line is read.
 */
export function batchFile(command: string[], home: string): string {
  const line = command.map((word) => quoted(word, home)).join(" ");
  if (/^[ -~]*$/.test(line)) {
    return `@${line} %*\r\n`;
  }
  return [
    "@setlocal",
    `@for /f "tokens=2 delims=:." %%p in ('chcp ^<nul') do @set "FIRSTFAULT_PAGE=%%p"`,
    "@chcp 65001 <nul >nul", // Without the first redirection, chcp would swallow a piped log.
    `@set FIRSTFAULT_COMMAND=${line}`,
    "@chcp %FIRSTFAULT_PAGE% <nul >nul",
    "@%FIRSTFAULT_COMMAND% %*",
    "",
  ].join("\r\n");
}

function quoted(word: string, home: string): string {
  const isAtHome = word.toLowerCase().startsWith(`${home.toLowerCase()}\\`);
  const rest = isAtHome ? word.slice(home.length) : word;
  return `"${isAtHome ? "%USERPROFILE%" : ""}${rest.replaceAll("%", "%%")}"`;
}
