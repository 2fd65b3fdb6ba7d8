// Sends a provider of pi's through pleat, but only if all its models have the URL that pleat expected. Another
// extension may have moved them, and their key must not go anywhere else.
export default function (pi) {
  const redirects = JSON.parse(process.env.PI_PLEAT_REDIRECTS);
  pi.on("session_start", (_, context) => {
    for (const { provider, from, to } of redirects) {
      const models = context.modelRegistry.getAll().filter((model) => model.provider === provider);
      if (models.every((model) => model.baseUrl === from || model.baseUrl === to)) {
        pi.registerProvider(provider, { baseUrl: to });
      } else {
        console.error(`pleat: calls to ${provider} will not pass through pleat: its models have other URLs than ${from}`);
      }
    }
  });
}
