const formsThatSendWhatTheyShow = () => ({
  wrapComponents: {
    // The stock Reset fills file fields with the text "string", and leaves their names on screen.
    // This one empties the form and builds it anew.
    parameters: (Original, { React, oas3Actions }) => (props) => {
      const [resets, setResets] = React.useState(0);
      const onResetClick = (pathMethod) => {
        oas3Actions.clearRequestBodyValue({ pathMethod });
        setResets(resets + 1);
      };
      return React.createElement(Original, { ...props, key: resets, onResetClick });
    },
  },
  statePlugins: {
    // A form that lacks a file is otherwise held back with no word. The service says what is missing.
    oas3: { wrapSelectors: { validateBeforeExecute: () => () => true, validateShallowRequired: () => () => [] } },
  },
});

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
SwaggerUIBundle({
  url: "/openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  tryItOutEnabled: true,
  validatorUrl: null,
  plugins: [formsThatSendWhatTheyShow],
});
